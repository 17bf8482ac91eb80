/* Commands of the form `NAME CHANNEL [NUMBER...]`, each of which reports on the stored readings. */
#include <stdio.h>
#include <string.h>

#include "logger.h"

enum { MOST_READINGS = PAGE_BYTES / CHANNELS, BINS = 6 };

struct series {
    int count, least, most, total;
    int16_t values[MOST_READINGS];
};

static void load(struct series *series, int channel) {
    struct sample sample;
    *series = (struct series){.least = INT16_MAX, .most = INT16_MIN};
    for (storage_rewind(); storage_next(&sample);) {
        int value = series->values[series->count++] = sample.values[channel];
        if (value < series->least) series->least = value;
        if (value > series->most) series->most = value;
        series->total += value;
    }
}

/* Moves past the word and the spaces after it, if it comes next. */
static int take_word(const char **line, const char *word) {
    size_t length = strlen(word);
    if (strncmp(*line, word, length) || ((*line)[length] && (*line)[length] != ' ')) return 0;
    for (*line += length; **line == ' ';) ++*line;
    return 1;
}

static int take_number(const char **line, int *number) {
    const char *start = *line;
    for (*number = 0; **line >= '0' && **line <= '9' && *number < INT16_MAX; ++*line)
        *number = *number * 10 + **line - '0';
    return *line != start && take_word(line, "");
}

static int summary(const struct series *series, const char *line) {
    printf("%d to %d, mean %d\n", series->least, series->most, series->total / series->count);
    return 1;
}

static int histogram(const struct series *series, const char *line) {
    int counts[BINS] = {0}, width = (series->most - series->least) / BINS + 1;
    for (int at = 0; at < series->count; at++) counts[(series->values[at] - series->least) / width]++;
    for (int bin = 0; bin < BINS; bin++) {
        printf("%5d ", series->least + bin * width);
        for (int mark = 0; mark < counts[bin]; mark++) putchar('#');
        putchar('\n');
    }
    return 1;
}

/* An alarm starts above one level, and ends below another. */
static int alarms(const struct series *series, const char *line) {
    int high, low, since = -1;
    if (!take_number(&line, &high) || !take_number(&line, &low) || low > high) return 0;
    for (int at = 0; at < series->count; at++) {
        if (since < 0 && series->values[at] > high) since = at;
        if (since >= 0 && (series->values[at] < low || at == series->count - 1)) {
            printf("from reading %d to %d\n", since, at);
            since = -1;
        }
    }
    return 1;
}

/* The slope of a least-squares line. */
static int trend(const struct series *series, const char *line) {
    int covariance = 0, variance = 0;
    for (int at = 0; at < series->count; at++) {
        int time = 2 * at - (series->count - 1);
        covariance += time * (series->values[at] - series->least);
        variance += time * time;
    }
    printf("%+d in 100 readings\n", variance ? 200 * covariance / variance : 0);
    return 1;
}

static const char *const channels[CHANNELS] = {"temperature", "pressure", "light"};
static const struct {
    const char *name;
    int (*run)(const struct series *series, const char *line);
} commands[] = {{"summary", summary}, {"histogram", histogram}, {"alarms", alarms}, {"trend", trend}};

int console_run(const char *line) {
    static struct series series;
    for (unsigned command = 0; command < sizeof commands / sizeof *commands; command++) {
        if (!take_word(&line, commands[command].name)) continue;
        for (int channel = 0; channel < CHANNELS; channel++) {
            if (!take_word(&line, channels[channel])) continue;
            load(&series, channel);
            return series.count && commands[command].run(&series, line);
        }
    }
    return 0;
}

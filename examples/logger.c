/* The core of a sensor data logger: a framed serial protocol, a ring of samples, statistics and a small console.
 * It is freestanding, so it compiles for a microcontroller as it does for the host. logger_main.c drives it. */
#include "logger.h"

enum { FRAME_START = 0x7e, FRAME_ESCAPE = 0x7d, ESCAPE_MASK = 0x20 };
enum { WAITING, IN_FRAME, ESCAPED };
enum { MESSAGE_SAMPLE = 1, MESSAGE_BATCH, MESSAGE_LIMITS, MESSAGE_COMMAND };

/* Output */

static void put_char(struct logger *log, char c) {
    if (log->output_length + 1 < sizeof log->output) {
        log->output[log->output_length++] = c;
        log->output[log->output_length] = 0;
    } else {
        log->overruns++;
    }
}

static void put_text(struct logger *log, const char *text) {
    while (*text) put_char(log, *text++);
}

static void put_number(struct logger *log, int32_t value, int decimals) {
    char digits[12];
    int count = 0;
    uint32_t rest = value < 0 ? 0u - (uint32_t)value : (uint32_t)value;
    do {
        digits[count++] = (char)('0' + rest % 10);
        rest /= 10;
    } while (rest || count <= decimals);
    if (value < 0) put_char(log, '-');
    while (count--) {
        put_char(log, digits[count]);
        if (decimals && count == decimals) put_char(log, '.');
    }
}

static void put_field(struct logger *log, const char *name, int32_t value, int decimals) {
    put_char(log, ' ');
    put_text(log, name);
    put_char(log, '=');
    put_number(log, value, decimals);
}

/* Samples */

static int16_t sample_at(const struct channel *channel, unsigned age) {
    return channel->samples[(channel->next + LOGGER_DEPTH - 1 - age) % LOGGER_DEPTH];
}

static void check_alarm(struct logger *log, unsigned index, int16_t value) {
    struct channel *channel = &log->channels[index];
    int margin = channel->alarm ? (channel->high - channel->low) / 16 : 0;
    int alarm = value > channel->high - margin ? 1 : value < channel->low + margin ? -1 : 0;
    if (alarm == channel->alarm) return;
    channel->alarm = (int8_t)alarm;
    put_text(log, alarm > 0 ? "high" : alarm < 0 ? "low" : "normal");
    put_field(log, "channel", (int32_t)index, 0);
    put_field(log, "value", value, 2);
    put_char(log, '\n');
}

void logger_record(struct logger *log, unsigned index, int16_t value) {
    if (index >= LOGGER_CHANNELS) {
        log->rejected++;
        return;
    }
    struct channel *channel = &log->channels[index];
    channel->smooth = channel->count ? channel->smooth + (value * 16 - channel->smooth) / 8 : value * 16;
    channel->samples[channel->next] = value;
    channel->next = (uint8_t)((channel->next + 1) % LOGGER_DEPTH);
    if (channel->count < LOGGER_DEPTH) channel->count++;
    check_alarm(log, index, value);
}

static uint32_t square_root(uint64_t value) {
    uint64_t root = 0, bit = (uint64_t)1 << 62;
    while (bit > value) bit >>= 2;
    for (; bit; bit >>= 2) {
        if (value >= root + bit) {
            value -= root + bit;
            root = (root >> 1) + bit;
        } else {
            root >>= 1;
        }
    }
    return (uint32_t)root;
}

static int16_t median(const struct channel *channel) {
    int16_t sorted[LOGGER_DEPTH];
    for (unsigned i = 0; i < channel->count; i++) {
        int16_t value = sample_at(channel, i);
        unsigned at = i;
        for (; at && sorted[at - 1] > value; at--) sorted[at] = sorted[at - 1];
        sorted[at] = value;
    }
    return sorted[channel->count / 2];
}

bool logger_statistics(const struct logger *log, unsigned index, struct statistics *out) {
    if (index >= LOGGER_CHANNELS || !log->channels[index].count) return false;
    const struct channel *channel = &log->channels[index];
    int32_t sum = 0;
    out->least = out->most = sample_at(channel, 0);
    for (unsigned i = 0; i < channel->count; i++) {
        int16_t value = sample_at(channel, i);
        if (value < out->least) out->least = value;
        if (value > out->most) out->most = value;
        sum += value;
    }
    out->mean = (int16_t)(sum / channel->count);
    uint64_t squares = 0;
    for (unsigned i = 0; i < channel->count; i++) {
        int64_t distance = sample_at(channel, i) - out->mean;
        squares += (uint64_t)(distance * distance);
    }
    out->deviation = (uint16_t)square_root(squares / channel->count);
    out->median = median(channel);
    return true;
}

/* The console */

static bool take_word(const char **text, const char *word) {
    const char *at = *text;
    while (*at == ' ') at++;
    for (; *word; word++, at++)
        if ((*at | 0x20) != *word) return false;
    if (*at && *at != ' ') return false;
    *text = at;
    return true;
}

static bool take_number(const char **text, int32_t *out) {
    const char *at = *text;
    int32_t value = 0;
    while (*at == ' ') at++;
    bool negative = *at == '-';
    if (negative || *at == '+') at++;
    if (*at < '0' || *at > '9') return false;
    while (*at >= '0' && *at <= '9') {
        value = value * 10 + (*at++ - '0');
        if (value > INT16_MAX) return false;
    }
    *out = negative ? -value : value;
    *text = at;
    return true;
}

static bool set_limits(struct logger *log, uint32_t index, int32_t low, int32_t high) {
    if (index >= LOGGER_CHANNELS || low >= high) return false;
    log->channels[index].low = (int16_t)low;
    log->channels[index].high = (int16_t)high;
    log->channels[index].alarm = 0;
    return true;
}

void logger_command(struct logger *log, const char *text) {
    int32_t index, low, high;
    struct statistics found;
    if (take_word(&text, "stats")) {
        if (!take_number(&text, &index) || !logger_statistics(log, (unsigned)index, &found)) {
            put_text(log, "no samples");
        } else {
            put_text(log, "stats");
            put_field(log, "min", found.least, 2);
            put_field(log, "max", found.most, 2);
            put_field(log, "mean", found.mean, 2);
            put_field(log, "median", found.median, 2);
            put_field(log, "deviation", found.deviation, 2);
            put_field(log, "smooth", log->channels[index].smooth / 16, 2);
        }
    } else if (take_word(&text, "limits")) {
        bool given = take_number(&text, &index) && take_number(&text, &low) && take_number(&text, &high);
        put_text(log, given && set_limits(log, (uint32_t)index, low, high) ? "ok" : "bad limits");
    } else if (take_word(&text, "link")) {
        put_text(log, "link");
        put_field(log, "frames", log->frames, 0);
        put_field(log, "corrupt", log->corrupt, 0);
        put_field(log, "rejected", log->rejected, 0);
        put_field(log, "overruns", log->overruns, 0);
    } else {
        put_text(log, "unknown command");
    }
    put_char(log, '\n');
}

/* The serial link: frames are delimited and escaped as in HDLC, and end in a CRC-16. */

static uint16_t crc16(const uint8_t *data, size_t length) {
    uint16_t crc = 0xffff;
    while (length--) {
        crc ^= (uint16_t)(*data++ << 8);
        for (int bit = 0; bit < 8; bit++) crc = (uint16_t)(crc & 0x8000 ? crc << 1 ^ 0x1021 : crc << 1);
    }
    return crc;
}

static int16_t read_i16(const uint8_t *data) { return (int16_t)(data[0] << 8 | data[1]); }

static size_t put_escaped(uint8_t *out, size_t at, uint8_t byte) {
    if (byte == FRAME_START || byte == FRAME_ESCAPE) {
        out[at++] = FRAME_ESCAPE;
        byte ^= ESCAPE_MASK;
    }
    out[at++] = byte;
    return at;
}

size_t logger_encode(const uint8_t *message, size_t length, uint8_t *out) {
    uint16_t crc = crc16(message, length);
    size_t at = 0;
    out[at++] = FRAME_START;
    for (size_t i = 0; i < length; i++) at = put_escaped(out, at, message[i]);
    at = put_escaped(out, at, (uint8_t)(crc >> 8));
    at = put_escaped(out, at, (uint8_t)crc);
    out[at++] = FRAME_START;
    return at;
}

static bool dispatch(struct logger *log, uint8_t *message, size_t length) {
    switch (message[0]) {
    case MESSAGE_SAMPLE:
        if (length != 4) return false;
        logger_record(log, message[1], read_i16(message + 2));
        return true;
    case MESSAGE_BATCH: { /* one whole sample, then differences of a byte each */
        if (length < 4) return false;
        int16_t value = read_i16(message + 2);
        logger_record(log, message[1], value);
        for (size_t i = 4; i < length; i++) {
            value = (int16_t)(value + (int8_t)message[i]);
            logger_record(log, message[1], value);
        }
        return true;
    }
    case MESSAGE_LIMITS:
        return length == 6 && set_limits(log, message[1], read_i16(message + 2), read_i16(message + 4));
    case MESSAGE_COMMAND:
        message[length] = 0;
        logger_command(log, (const char *)message + 1);
        return true;
    default:
        return false;
    }
}

void logger_receive(struct logger *log, uint8_t byte) {
    if (byte == FRAME_START) {
        size_t length = log->frame_length;
        if (length >= 3 && log->state == IN_FRAME && crc16(log->frame, length) == 0) {
            log->frames++;
            if (!dispatch(log, log->frame, length - 2)) log->rejected++;
        } else if (length) {
            log->corrupt++;
        }
        log->frame_length = 0;
        log->state = IN_FRAME;
    } else if (log->state == IN_FRAME && byte == FRAME_ESCAPE) {
        log->state = ESCAPED;
    } else if (log->frame_length == sizeof log->frame) {
        log->state = WAITING;
    } else if (log->state != WAITING) {
        log->frame[log->frame_length++] = log->state == ESCAPED ? byte ^ ESCAPE_MASK : byte;
        log->state = IN_FRAME;
    }
}

void logger_start(struct logger *log) {
    for (unsigned i = 0; i < LOGGER_CHANNELS; i++) {
        log->channels[i].next = log->channels[i].count = 0;
        set_limits(log, i, INT16_MIN, INT16_MAX);
    }
    log->frames = log->corrupt = log->rejected = log->overruns = 0;
    log->frame_length = log->output_length = 0;
    log->output[0] = 0;
    log->state = WAITING;
}

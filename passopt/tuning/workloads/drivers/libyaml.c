/* LibYAML parses a configuration file into events. */
#include <yaml.h>
#include "../harness.h"

enum { TEXT_BYTES = 24000 };

static char *put_indent(char *at, int depth) {
    while (depth--) at = put_text(at, "  ");
    return at;
}

static char *put_words(char *at, int most, const char *gap) {
    for (int count = random_below(most); count; count--) at = put_text(put_word(at), gap);
    return put_word(at);
}

static char *put_entry(char *at, int depth) {
    at = put_text(put_word(put_indent(at, depth)), ":");
    switch (random_below(depth < 3 ? 9 : 7)) {
    case 0: return put_text(put_number(put_text(at, " "), random_skewed(100000)), "\n");
    case 1: return put_text(put_words(put_text(at, " \""), 8, " "), "\\n\"\n");
    case 2: return put_text(put_words(put_text(at, " ["), 5, ", "), "]\n");
    case 3: return put_text(put_words(put_text(at, " true  # "), 6, " "), "\n");
    case 4: return put_text(put_words(put_indent(put_text(at, " |\n"), depth + 1), 12, " "), "\n");
    case 5: return put_text(put_words(put_text(at, " "), 4, " "), "\n");
    case 6:
        for (int items = 1 + random_below(4); items; items--)
            at = put_word(put_text(put_indent(put_text(at, "\n"), depth + 1), "- "));
        return put_text(at, "\n");
    default:
        at = put_text(at, "\n");
        for (int entries = 1 + random_below(5); entries; entries--) at = put_entry(at, depth + 1);
        return at;
    }
}

void work(int rounds) {
    static char text[2 * TEXT_BYTES];
    char *end = text;
    while (end < text + TEXT_BYTES) end = put_entry(end, 0);
    for (int round = 0; round < rounds; round++) {
        yaml_parser_t parser;
        REQUIRE(yaml_parser_initialize(&parser));
        yaml_parser_set_input_string(&parser, (unsigned char *)text, end - text);
        for (int done = 0; !done;) {
            yaml_event_t event;
            REQUIRE(yaml_parser_parse(&parser, &event));
            observe(event.type + 16 * event.start_mark.index);
            if (event.type == YAML_SCALAR_EVENT) observe_bytes(event.data.scalar.value, event.data.scalar.length);
            done = event.type == YAML_STREAM_END_EVENT;
            yaml_event_delete(&event);
        }
        yaml_parser_delete(&parser);
    }
}

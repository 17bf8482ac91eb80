/* Loads YAML and writes it out again. A broken document must be refused. */
#include <stdio.h>
#include <string.h>

#include "yaml.h"

static unsigned char written[2000];

static int rewrite(const char *text) {
    yaml_parser_t parser;
    yaml_emitter_t emitter;
    yaml_document_t document;
    size_t length = 0;
    if (!yaml_parser_initialize(&parser) || !yaml_emitter_initialize(&emitter)) return 0;
    yaml_parser_set_input_string(&parser, (const unsigned char *)text, strlen(text));
    yaml_emitter_set_output_string(&emitter, written, sizeof written - 1, &length);
    int done = yaml_parser_load(&parser, &document) && yaml_emitter_dump(&emitter, &document);
    written[length] = 0;
    printf("%s\n", parser.problem ? parser.problem : (char *)written);
    yaml_parser_delete(&parser);
    yaml_emitter_delete(&emitter);
    return done;
}

int main(void) {
    return !rewrite("%YAML 1.1\n%TAG !s! tag:sensor,2020:\n---\n"
                    "probe: &first !s!thermal {pin: 4, range: [-40, 125], name: 'it''s outside'}\n"
                    "spare: *first # the same part\n"
                    "? [a, b]\n: \"tab\\t\\u00e9\\x41\"\n"
                    "notes: |+\n  one\n   two\n\n"
                    "folded: >-\n  three\n  four\n"
                    "steps:\n- wait: 10\n- - nested\n  - caf\xc3\xa9\n") ||
           rewrite("open: [1, 2\nnext: }") || rewrite("lost: *anchor");
}

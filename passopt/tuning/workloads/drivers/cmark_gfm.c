/* cmark-gfm turns Markdown into HTML. */
#include <cmark-gfm.h>
#include <stdlib.h>
#include <string.h>
#include "../harness.h"

enum { TEXT_BYTES = 40000 };

static char *put_line(char *at) {
    static const char *const marks[][2] = {
        {"*", "*"}, {"**", "**"}, {"`", "()`"}, {"[", "](docs/page.html)"}, {"", " &amp;"}, {"\"", "\""}, {"", "."},
    };
    for (int words = 4 + random_below(10); words; words--) {
        int mark = random_below(50);
        at = mark < 7 ? put_text(put_word(put_text(at, marks[mark][0])), marks[mark][1]) : put_word(at);
        *at++ = words > 1 ? ' ' : '\n';
    }
    return at;
}

static char *put_block(char *at) {
    static const char *const starts[] = {"", "", "", "- ", "1. ", "> ", "    ", "## "};
    int kind = random_below(8);
    for (int lines = kind == 7 ? 1 : 1 + random_below(6); lines; lines--) at = put_line(put_text(at, starts[kind]));
    return put_text(at, "\n");
}

void work(int rounds) {
    static char text[TEXT_BYTES + 4096];
    char *end = text;
    while (end < text + TEXT_BYTES) end = put_block(end);
    for (int round = 0; round < rounds; round++) {
        char *html = cmark_markdown_to_html(text, end - text, round % 2 ? CMARK_OPT_VALIDATE_UTF8 : CMARK_OPT_SMART);
        REQUIRE(html);
        observe_bytes(html, strlen(html));
        free(html);
    }
}

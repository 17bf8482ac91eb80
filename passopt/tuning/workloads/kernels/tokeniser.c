/* An editor's view of source code: tokens, a search with wildcards, and escaping for HTML. */
#include "../harness.h"

enum { TEXT_BYTES = 60000 };
typedef enum { END, NAME, KEYWORD, NUMBER, STRING, COMMENT, OPERATOR } Kind;
typedef struct {
    const char *at, *end;
    int line;
    uint32_t value;
} Scanner;

static int is_digit(int c) { return c >= '0' && c <= '9'; }
static int is_letter(int c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
static int peek(const Scanner *scanner, int ahead) {
    return scanner->end - scanner->at > ahead ? scanner->at[ahead] : 0;
}

static int is_keyword(const char *name, int length) {
    static const char *const keywords[] = {"char", "else", "for", "if", "int", "return", "static", "while"};
    for (unsigned word = 0; word < sizeof keywords / sizeof *keywords; word++) {
        int at = 0;
        while (at < length && keywords[word][at] == name[at]) at++;
        if (at == length && !keywords[word][at]) return 1;
    }
    return 0;
}

ENTRY Kind next_token(Scanner *scanner) {
    int c;
    for (; (c = peek(scanner, 0)) == ' ' || c == '\t' || c == '\n'; scanner->at++) scanner->line += c == '\n';
    const char *start = scanner->at;
    scanner->value = 0;
    if (!c) return END;
    if (is_letter(c)) {
        for (; is_letter(c = peek(scanner, 0)) || is_digit(c); scanner->at++) scanner->value = scanner->value * 31 + c;
        return is_keyword(start, scanner->at - start) ? KEYWORD : NAME;
    }
    if (is_digit(c)) {
        int base = c == '0' && peek(scanner, 1) == 'x' ? 16 : 10;
        for (scanner->at += base == 16 ? 2 : 0; is_digit(c = peek(scanner, 0)) || c == '.' || c == 'e'; scanner->at++)
            if (is_digit(c)) scanner->value = scanner->value * base + (c - '0');
        return NUMBER;
    }
    scanner->at++;
    switch (c) {
    case '"':
    case '\'':
        while (peek(scanner, 0) && peek(scanner, 0) != c) scanner->at += peek(scanner, 0) == '\\' ? 2 : 1;
        scanner->value = ++scanner->at - start;
        return STRING;
    case '/':
        if (peek(scanner, 0) == '/') {
            while (peek(scanner, 0) && peek(scanner, 0) != '\n') scanner->at++;
            return COMMENT;
        }
        if (peek(scanner, 0) != '*') break;
        while (peek(scanner, 1) && !(peek(scanner, 0) == '*' && peek(scanner, 1) == '/')) scanner->at++;
        scanner->at += 2;
        return COMMENT;
    case '+':
    case '-':
    case '&':
    case '|':
    case '<':
    case '>':
        if (peek(scanner, 0) == c || peek(scanner, 0) == '=' || (c == '-' && peek(scanner, 0) == '>')) scanner->at++;
        break;
    case '=':
    case '!':
    case '*': scanner->at += peek(scanner, 0) == '='; break;
    }
    scanner->value = c * 4 + (scanner->at - start);
    return OPERATOR;
}

ENTRY int count_matching_lines(const char *text, const char *end, const char *pattern) {
    int lines = 0;
    while (text < end) {
        const char *want = pattern, *star = NULL, *resume = text;
        while (text < end && *text != '\n') {
            if (*want == '*') star = ++want, resume = text;
            else if (*want == '?' || *want == *text) want++, text++;
            else want = star, text = ++resume; /* every pattern starts with a star */
        }
        while (*want == '*') want++;
        lines += !*want;
        text += text < end;
    }
    return lines;
}

ENTRY int escape_html(const char *text, int count, char *escaped) {
    char *out = escaped;
    for (int at = 0; at < count; at++) {
        const char *entity = text[at] == '<' ? "&lt;" : text[at] == '>' ? "&gt;" : text[at] == '&' ? "&amp;" : NULL;
        if (!entity) *out++ = text[at];
        else
            while (*entity) *out++ = *entity++;
    }
    return out - escaped;
}

void work(int rounds) {
    static const char *const patterns[] = {"*for*<*", "*e?a*;", "*if (*0x1*", "*t*t*t*"};
    static char text[TEXT_BYTES], escaped[5 * TEXT_BYTES];
    fill_source_code(text, TEXT_BYTES);
    for (int round = 0; round < rounds; round++) {
        Scanner scanner = {.at = text, .end = text + TEXT_BYTES};
        for (Kind kind; (kind = next_token(&scanner));) observe(kind + 8 * (uint64_t)scanner.value);
        observe(scanner.line);
        observe(count_matching_lines(text, scanner.end, patterns[round % 4]));
        observe_bytes(escaped, escape_html(text + round % 64, TEXT_BYTES - 64, escaped));
    }
}

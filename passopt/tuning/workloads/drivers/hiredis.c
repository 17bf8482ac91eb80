/* hiredis reads a stream of replies that arrives in packets. */
#include <read.h>
#include "../harness.h"

enum { STREAM_BYTES = 60000, PACKET = 1460 };

static char *put_reply(char *at, int depth) {
    char text[128], *end = text;
    switch (random_below(depth < 2 ? 8 : 6)) {
    case 0: return put_text(put_word(put_text(at, "+")), "\r\n");
    case 1:
    case 2: return put_text(put_number(put_text(at, ":"), 1 + random_skewed(1 << 30)), "\r\n");
    case 3: return put_text(at, random_below(2) ? "$-1\r\n" : "#t\r\n");
    case 4:
    case 5:
        for (int words = random_below(6); words >= 0; words--) end = put_text(put_word(end), ":");
        *end = 0;
        at = put_text(put_number(put_text(at, "$"), end - text), "\r\n");
        return put_text(put_text(at, text), "\r\n");
    default: {
        int count = 1 + random_below(8);
        at = put_text(put_number(put_text(at, "*"), count), "\r\n");
        while (count--) at = put_reply(at, depth + 1);
        return at;
    }
    }
}

static void *seen(const redisReadTask *task, uint64_t value) {
    observe(value * 16 + task->type);
    return &checksum;
}
static void *on_string(const redisReadTask *task, char *text, size_t length) {
    return seen(task, length * 256 + text[length / 2]);
}
static void *on_array(const redisReadTask *task, size_t count) { return seen(task, count); }
static void *on_integer(const redisReadTask *task, long long value) { return seen(task, value); }
static void *on_nil(const redisReadTask *task) { return seen(task, 0); }
static void *on_bool(const redisReadTask *task, int value) { return seen(task, value); }

void work(int rounds) {
    static char stream[STREAM_BYTES + 8192];
    redisReplyObjectFunctions handlers = {on_string, on_array, on_integer, NULL, on_nil, on_bool, NULL};
    redisReader *reader = redisReaderCreateWithFunctions(&handlers);
    char *end = stream;
    REQUIRE(reader);
    while (end < stream + STREAM_BYTES) end = put_reply(end, 0);
    for (int round = 0; round < rounds; round++)
        for (char *at = stream; at < end;) {
            int length = PACKET - random_below(200);
            if (length > end - at) length = end - at;
            REQUIRE(redisReaderFeed(reader, at, length) == REDIS_OK);
            at += length;
            for (void *reply = reader; reply;) REQUIRE(redisReaderGetReply(reader, &reply) == REDIS_OK);
        }
    redisReaderFree(reader);
}

/* Word counts over a sliding window, in a Robin Hood table that grows, with deletion by shifting back. */
#include <stdlib.h>
#include <string.h>
#include "../harness.h"

enum { TEXT_BYTES = 80000, WINDOW = 3000 };
typedef struct {
    const char *key;
    uint32_t hash;
    uint16_t length, count;
} Slot;
typedef struct {
    Slot *slots;
    uint32_t mask, used;
} Table;

static uint32_t hash_of(const char *key, int length) {
    uint32_t hash = 2166136261u;
    for (int at = 0; at < length; at++) hash = (hash ^ (uint8_t)key[at]) * 16777619u;
    return hash ^ hash >> 15;
}

static uint32_t distance(const Table *table, uint32_t at) { return (at - table->slots[at].hash) & table->mask; }

static int same_key(const Slot *slot, const char *key, int length) {
    if (slot->length != length) return 0;
    for (int at = 0; at < length; at++)
        if (slot->key[at] != key[at]) return 0;
    return 1;
}

Slot *table_find(const Table *table, const char *key, int length, uint32_t hash) {
    for (uint32_t at = hash & table->mask, steps = 0;; at = (at + 1) & table->mask, steps++) {
        Slot *slot = &table->slots[at];
        if (!slot->key || distance(table, at) < steps) return NULL;
        if (slot->hash == hash && same_key(slot, key, length)) return slot;
    }
}

static void place(Table *table, Slot moving) {
    uint32_t at = moving.hash & table->mask;
    for (uint32_t steps = 0; table->slots[at].key; at = (at + 1) & table->mask, steps++)
        if (distance(table, at) < steps) {
            Slot richer = table->slots[at];
            steps = distance(table, at);
            table->slots[at] = moving;
            moving = richer;
        }
    table->slots[at] = moving;
}

void table_resize(Table *table, uint32_t size) {
    Table old = *table;
    table->slots = calloc(size, sizeof(Slot));
    REQUIRE(table->slots);
    table->mask = size - 1;
    for (uint32_t at = 0; old.slots && at <= old.mask; at++)
        if (old.slots[at].key) place(table, old.slots[at]);
    free(old.slots);
}

ENTRY int table_add(Table *table, const char *key, int length) {
    uint32_t hash = hash_of(key, length);
    Slot *slot = table_find(table, key, length, hash);
    if (slot) return ++slot->count;
    if (++table->used > table->mask / 8 * 7) table_resize(table, 2 * (table->mask + 1));
    place(table, (Slot){key, hash, length, 1});
    return 1;
}

ENTRY void table_remove(Table *table, const char *key, int length) {
    Slot *slot = table_find(table, key, length, hash_of(key, length));
    REQUIRE(slot);
    if (--slot->count) return;
    uint32_t at = slot - table->slots, next = (at + 1) & table->mask;
    for (; table->slots[next].key && distance(table, next); at = next, next = (next + 1) & table->mask)
        table->slots[at] = table->slots[next];
    table->slots[at].key = NULL;
    table->used--;
}

void work(int rounds) {
    static char text[TEXT_BYTES];
    static int starts[TEXT_BYTES / 2];
    int words = 0;
    fill_prose(text, TEXT_BYTES);
    for (int at = 1; at < TEXT_BYTES; at++)
        if (text[at - 1] == ' ' && text[at] != ' ') starts[words++] = at;
    for (int round = 0; round < rounds; round++) {
        Table table = {0};
        int phrase = 1 + round % 2; /* single words, then pairs */
        table_resize(&table, 16);
        for (int word = random_below(500), first = word; word + phrase < words; word++) {
            observe(table_add(&table, text + starts[word], starts[word + phrase] - starts[word]));
            int old = word - WINDOW;
            if (old >= first) table_remove(&table, text + starts[old], starts[old + phrase] - starts[old]);
        }
        observe(table.used);
        free(table.slots);
    }
}

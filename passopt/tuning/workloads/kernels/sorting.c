/* Records sorted three ways: quicksort with insertion sort, a stable merge sort, and a radix sort. */
#include <string.h>
#include "../harness.h"

enum { COUNT = 6000, SMALL = 16 };
typedef struct {
    uint32_t key, payload;
} Record;

static void insertion_sort(Record *records, int count) {
    for (int next = 1; next < count; next++) {
        Record moving = records[next];
        int at = next;
        for (; at > 0 && records[at - 1].key > moving.key; at--) records[at] = records[at - 1];
        records[at] = moving;
    }
}

static uint32_t median(uint32_t a, uint32_t b, uint32_t c) {
    if (a < b) return b < c ? b : a < c ? c : a;
    return a < c ? a : b < c ? c : b;
}

void quicksort(Record *records, int count) {
    while (count > SMALL) {
        uint32_t pivot = median(records[0].key, records[count / 2].key, records[count - 1].key);
        int low = 0, high = count - 1;
        while (low <= high) {
            while (records[low].key < pivot) low++;
            while (records[high].key > pivot) high--;
            if (low <= high) {
                Record held = records[low];
                records[low++] = records[high];
                records[high--] = held;
            }
        }
        quicksort(records, high + 1);
        records += low;
        count -= low;
    }
    insertion_sort(records, count);
}

void merge_sort(Record *records, Record *spare, int count) {
    if (count <= SMALL / 2) {
        insertion_sort(records, count);
        return;
    }
    int half = count / 2, left = 0, right = half, out = 0;
    merge_sort(records, spare, half);
    merge_sort(records + half, spare, count - half);
    for (int at = 0; at < half; at++) spare[at] = records[at];
    while (left < half && right < count) {
        if (records[right].key < spare[left].key) records[out++] = records[right++];
        else records[out++] = spare[left++];
    }
    while (left < half) records[out++] = spare[left++];
}

void radix_sort(Record *records, Record *spare, int count) {
    for (int shift = 0; shift < 32; shift += 8) {
        int starts[257] = {0};
        for (int at = 0; at < count; at++) starts[(records[at].key >> shift & 255) + 1]++;
        for (int digit = 0; digit < 256; digit++) starts[digit + 1] += starts[digit];
        for (int at = 0; at < count; at++) spare[starts[records[at].key >> shift & 255]++] = records[at];
        Record *held = records;
        records = spare;
        spare = held;
    }
}

void work(int rounds) {
    static Record quick[COUNT], merged[COUNT], by_radix[COUNT], spare[COUNT];
    for (int round = 0; round < rounds; round++) {
        int count = COUNT - random_below(500);
        for (int at = 0; at < count; at++) /* one round in four is nearly in order */
            quick[at] = (Record){round % 4 == 3 ? at * 16u + random_below(900) : random_word(), at};
        memcpy(merged, quick, sizeof quick);
        memcpy(by_radix, quick, sizeof quick);
        quicksort(quick, count);
        merge_sort(merged, spare, count);
        radix_sort(by_radix, spare, count);
        REQUIRE(!memcmp(merged, by_radix, sizeof merged));
        observe_bytes(quick, sizeof quick);
        observe_bytes(merged, sizeof merged);
    }
}

/* What lever programs may call. It is valid C and C++, and needs no other header. */
typedef unsigned char u8;
typedef unsigned u32;
typedef unsigned long long u64;
typedef u32 entry(u32, u32);

/* Two types of one size, which may not alias. */
typedef unsigned long word;
#if __SIZEOF_LONG__ == 8
typedef unsigned long long other_word;
#else
typedef unsigned other_word;
#endif

#ifdef __cplusplus
#define _Bool bool
extern "C" {
#endif

void note(u32 value); /* adds it to the checksum */
void note_float(float value);
void note_bytes(const void *bytes, u32 count);
void fill(void *bytes, u32 count, u32 seed);
void fill_eight(void *bytes, u32 seed);
void fill_key(void *words, u32 bytes); /* with words that end_check knows again */

/* Prints the checksum. On standard error follow the bytes of stack used since begin_check, and the key words left. */
void begin_check(void), end_check(const char *name);

void try_secrets(entry *function); /* calls it with each of several secrets as its first argument */

#ifdef __cplusplus
}
#endif

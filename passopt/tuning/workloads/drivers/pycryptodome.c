/* Messages encrypted by ChaCha20, authenticated by Poly1305, and hashed by SHA-256 and SHA-3. */
#include "../harness.h"

/* The library has no headers: Python declares these. Each returns 0 if all went well. */
typedef struct State State;
int chacha20_init(State **, const uint8_t *key, size_t, const uint8_t *nonce, size_t);
int chacha20_encrypt(State *, const uint8_t *in, uint8_t *out, size_t);
int chacha20_destroy(State *);
int poly1305_init(State **, const uint8_t *r, size_t, const uint8_t *s, size_t);
int poly1305_update(State *, const uint8_t *, size_t);
int poly1305_digest(const State *, uint8_t *, size_t);
int poly1305_destroy(State *);
int SHA256_init(State **);
int SHA256_update(State *, const uint8_t *, size_t);
int SHA256_digest(const State *, uint8_t *, size_t);
int SHA256_destroy(State *);
int keccak_init(State **, size_t capacity, uint8_t rounds);
int keccak_absorb(State *, const uint8_t *, size_t);
int keccak_digest(State *, uint8_t *, size_t, uint8_t padding);
int keccak_destroy(State *);

enum { LONGEST = 8192 };

void work(int rounds) {
    static uint8_t message[LONGEST], secret[LONGEST], key[32], tag[16], digest[32];
    fill_prose((char *)message, LONGEST);
    for (int round = 0; round < rounds; round++) {
        size_t length = 64 + random_below(LONGEST - 64);
        State *state;
        REQUIRE(!chacha20_init(&state, key, sizeof key, tag, 12));
        REQUIRE(!chacha20_encrypt(state, message, secret, length) && !chacha20_destroy(state));
        REQUIRE(!poly1305_init(&state, secret, 16, secret + 16, 16) && !poly1305_update(state, secret, length));
        REQUIRE(!poly1305_digest(state, tag, sizeof tag) && !poly1305_destroy(state));
        REQUIRE(!SHA256_init(&state) && !SHA256_update(state, secret, length));
        REQUIRE(!SHA256_digest(state, key, sizeof key) && !SHA256_destroy(state));
        REQUIRE(!keccak_init(&state, 64, 24) && !keccak_absorb(state, secret, length));
        REQUIRE(!keccak_digest(state, digest, sizeof digest, 6) && !keccak_destroy(state));
        observe_bytes(key, sizeof key);
        observe_bytes(tag, sizeof tag);
        observe_bytes(digest, sizeof digest);
    }
}

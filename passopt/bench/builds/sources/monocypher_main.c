/* Two parties stretch a password, agree on a key, and exchange a signed and encrypted message. */
#include <stdio.h>
#include <string.h>

#include "monocypher.h"
#include "sample.h"

static uint8_t text[300], sealed[sizeof text], opened[sizeof text];
static uint64_t work[8 * 1024 / sizeof(uint64_t)];

int main(void) {
    uint8_t secrets[2][32], publics[2][32], shared[2][32], signer[64], signature[64], mac[16];
    fill(text, sizeof text);
    for (int side = 0; side < 2; side++) {
        crypto_argon2_config config = {CRYPTO_ARGON2_ID, 8, 2, 1};
        crypto_argon2_inputs inputs = {text + side, text + 100, 20, 16};
        crypto_argon2(secrets[side], 32, work, config, inputs, crypto_argon2_no_extras);
        crypto_x25519_public_key(publics[side], secrets[side]);
    }
    for (int side = 0; side < 2; side++) crypto_x25519(shared[side], secrets[side], publics[!side]);
    if (crypto_verify32(shared[0], shared[1])) return 1;
    crypto_aead_lock(sealed, mac, shared[0], text, NULL, 0, text, sizeof text);
    if (crypto_aead_unlock(opened, mac, shared[1], text, NULL, 0, sealed, sizeof text)) return 2;
    if (memcmp(opened, text, sizeof text)) return 3;
    crypto_eddsa_key_pair(signer, publics[0], secrets[0]);
    crypto_eddsa_sign(signature, signer, sealed, sizeof sealed);
    if (crypto_eddsa_check(signature, publics[0], sealed, sizeof sealed)) return 4;
    sealed[7] ^= 1;
    if (!crypto_eddsa_check(signature, publics[0], sealed, sizeof sealed)) return 5;
    if (!crypto_aead_unlock(opened, mac, shared[1], text, NULL, 0, sealed, sizeof text)) return 6;
    printf("%x %x\n", checksum(signature, sizeof signature), checksum(mac, sizeof mac));
    return 0;
}

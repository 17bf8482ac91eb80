// MARISA builds a trie of paths, then answers look-ups, reverse look-ups and searches by prefix.
#include <marisa/trie.h>
#include "../harness.h"

constexpr int KEYS = 1500, ROUNDS_A_BUILD = 12;

void work(int rounds) {
    static char keys[KEYS][48];
    static size_t lengths[KEYS];
    for (int key = 0; key < KEYS; key++) lengths[key] = put_word(put_text(put_word(keys[key]), "/")) - keys[key];
    marisa::Trie trie;
    marisa::Agent agent;
    for (int round = 0; round < rounds; round++) {
        if (round % ROUNDS_A_BUILD == 0) {
            marisa::Keyset keyset;
            for (int key = 0; key < KEYS; key++)
                if (random_below(8)) keyset.push_back(keys[key], lengths[key]);
            trie.build(keyset);
        }
        for (int query = 0; query < 300; query++) {
            int key = random_below(KEYS);
            agent.set_query(keys[key], lengths[key]);
            observe(trie.lookup(agent) ? agent.key().id() : KEYS);
            agent.set_query(keys[key], lengths[key]);
            while (trie.common_prefix_search(agent)) observe(agent.key().length());
            agent.set_query(keys[key], 4);
            for (int found = 0; found < 3 && trie.predictive_search(agent); found++) observe(agent.key().id());
            agent.set_query(static_cast<size_t>(random_below(static_cast<int>(trie.num_keys()))));
            trie.reverse_lookup(agent);
            observe_bytes(agent.key().ptr(), agent.key().length());
        }
    }
}

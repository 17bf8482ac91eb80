// Builds tries in several layouts, stores and searches them, and catches the library's exception.
#include <marisa/trie.h>

#include <cstdio>

int main() {
    const int layouts[] = {1 | MARISA_TEXT_TAIL | MARISA_LABEL_ORDER, 4 | MARISA_BINARY_TAIL | MARISA_WEIGHT_ORDER};
    for (int layout : layouts) {
        marisa::Keyset keys;
        marisa::Trie built, trie;
        marisa::Agent agent;
        char key[40];
        for (unsigned n = 0; n < 3000; n++) keys.push_back(key, std::sprintf(key, "%u/%x", n % 97, n * n * 7919), n % 5);
        built.build(keys, layout);
        built.save("stored.trie");
        layout & MARISA_TEXT_TAIL ? trie.load("stored.trie") : trie.mmap("stored.trie");
        std::size_t sum = 0;
        for (std::size_t n = 0; n < keys.size(); n++) {
            agent.set_query(keys[n].ptr(), keys[n].length());
            if (!trie.lookup(agent) || agent.key().id() != keys[n].id()) return 1;
            agent.set_query(keys[n].id());
            trie.reverse_lookup(agent);
            if (agent.key().length() != keys[n].length()) return 2;
        }
        for (agent.set_query("4"); trie.predictive_search(agent);) sum = sum * 31 + agent.key().id();
        for (agent.set_query("1/1eef0"); trie.common_prefix_search(agent);) sum = sum * 31 + agent.key().id();
        std::printf("%zu %zu %zu %zx\n", trie.num_keys(), trie.num_nodes(), trie.io_size(), sum);
    }
    try {
        marisa::Trie().load("absent.trie");
    } catch (const marisa::Exception &error) {
        return error.error_code() != MARISA_IO_ERROR;
    }
    return 3;
}

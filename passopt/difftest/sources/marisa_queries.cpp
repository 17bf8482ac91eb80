#include <marisa/iostream.h>
#include <marisa/trie.h>

#include <iostream>
#include <sstream>
#include <string>

static void query(const marisa::Trie &trie, const std::string &text) {
    marisa::Agent agent;
    agent.set_query(text.c_str());
    std::cout << text << ' ' << trie.lookup(agent);
    for (agent.set_query(text.c_str()); trie.common_prefix_search(agent);) std::cout << " <" << agent.key().id();
    for (agent.set_query(text.c_str()); trie.predictive_search(agent);) std::cout << " >" << agent.key().id();
    std::cout << '\n';
}

int main() {
    unsigned state = 1;
    auto random = [&state](unsigned limit) { return ((state = state * 1664525 + 1013904223) >> 16) % limit; };
    auto word = [&random](unsigned length) {
        std::string text;
        while (length--) text += char('a' + random(5));
        return text;
    };
    for (int tries = 1; tries <= 4; tries++) {
        marisa::Keyset keys;
        for (int count = 0; count < 3000; count++) {
            std::string key = word(1 + random(14));
            keys.push_back(key.data(), key.size(), float(random(9)));
        }
        marisa::Trie built, trie;
        built.build(keys, tries | (tries % 2 ? MARISA_TEXT_TAIL : MARISA_BINARY_TAIL) |
                              (tries > 2 ? MARISA_LABEL_ORDER : MARISA_WEIGHT_ORDER));
        std::stringstream stored;
        stored << built;
        stored >> trie;
        std::cout << trie.num_keys() << ' ' << trie.num_nodes() << ' ' << trie.io_size() << '\n';
        for (int count = 0; count < 40; count++) query(trie, word(3 + random(4)));
        try {
            marisa::Agent agent;
            for (std::size_t id = 0;; id += 97) {
                agent.set_query(id);
                trie.reverse_lookup(agent);
                std::cout << std::string(agent.key().ptr(), agent.key().length()) << '\n';
            }
        } catch (const marisa::Exception &error) {
            std::cout << "past the end: " << error.error_code() << '\n';
        }
        try {
            std::stringstream cut(stored.str().substr(0, 900 * tries));
            cut >> trie;
        } catch (const marisa::Exception &error) {
            std::cout << "cut short: " << error.error_code() << '\n';
        }
    }
}

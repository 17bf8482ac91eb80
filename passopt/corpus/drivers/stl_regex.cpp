// Instantiates the compiler and the matcher of regular expressions.
#include <regex>

bool matches(const std::string &text, const std::string &pattern) {
    return std::regex_search(text, std::regex(pattern));
}

#include <stdbool.h>

bool print_commonest_word(const char *text);

int main(int count, char **words) { return count == 2 && print_commonest_word(words[1]) ? 0 : 1; }

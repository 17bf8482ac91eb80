static unsigned steps(unsigned long value) {
    unsigned taken = 0;
    for (; value != 1; taken++) value = value % 2 ? 3 * value + 1 : value / 2;
    return taken;
}

int main(int count, char **words) {
    unsigned total = 0;
    for (unsigned long value = count; value < 200000; value++) total += steps(value);
    return total == 0;
}

/* Counts the primes below a limit, and finds the one that starts the longest Collatz sequence. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static void sieve(char *composite, long limit) {
    for (long prime = 2; prime * prime < limit; prime++)
        if (!composite[prime])
            for (long multiple = prime * prime; multiple < limit; multiple += prime) composite[multiple] = 1;
}

static int collatz_steps(uint64_t number) {
    int steps = 0;
    for (; number > 1; steps++) number = number % 2 ? 3 * number + 1 : number / 2;
    return steps;
}

int main(int count, char **arguments) {
    long limit = count == 2 ? atol(arguments[1]) : 0, primes = 0, champion = 0;
    char *composite = limit > 0 ? calloc(limit, 1) : NULL;
    if (!composite) {
        fputs("usage: primes LIMIT\n", stderr);
        return 2;
    }
    sieve(composite, limit);
    int most = 0;
    for (long number = 2; number < limit; number++) {
        if (composite[number]) continue;
        int steps = collatz_steps(number);
        primes++;
        if (steps > most) most = steps, champion = number;
    }
    printf("%ld primes; %ld takes %d steps\n", primes, champion, most);
    free(composite);
    return 0;
}

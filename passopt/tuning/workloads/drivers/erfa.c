/* A star catalogue moved to another epoch and seen from a moving Earth, with calendar dates. */
#include <erfa.h>
#include "../harness.h"

enum { STARS = 400 };

void work(int rounds) {
    static double stars[STARS][2][3];
    for (int star = 0; star < STARS; star++) {
        eraS2c(6.28 * random_unit(), 3 * random_unit() - 1.5, stars[star][0]);
        for (int axis = 0; axis < 3; axis++) stars[star][1][axis] = 1e-6 * (random_unit() - 0.5);
    }
    for (int round = 0; round < rounds; round++) {
        double turn[3][3], sun[3], speed[3], years = 50 * random_unit();
        eraIr(turn);
        eraRz(1e-4 * years, turn);
        eraRx(0.409, turn);
        eraS2c(years, 0.1, sun);
        eraSxp(1e-4, sun, speed);
        for (int star = 0; star < STARS; star++) {
            double moved[2][3], direction[3], bent[3], seen[3], turned[3], length, epoch, day, fraction;
            int date[3];
            eraPvu(years, stars[star], moved);
            eraPn(moved[0], &length, direction);
            eraLdsun(direction, sun, 1, bent);
            eraAb(bent, speed, 1, 0.999999995, seen);
            eraRxp(turn, seen, turned);
            REQUIRE(!eraJd2cal(2451545, 365.25 * years + star * length, &date[0], &date[1], &date[2], &fraction));
            REQUIRE(!eraCal2jd(date[0], date[1], date[2], &epoch, &day));
            for (int axis = 0; axis < 3; axis++) observe_double(turned[axis]);
            observe_double(day + fraction);
        }
    }
}

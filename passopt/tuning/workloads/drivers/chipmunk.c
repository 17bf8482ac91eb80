/* Chipmunk lets discs and boxes tumble in a box whose gravity turns. */
#include <chipmunk/chipmunk.h>
#include "../harness.h"

enum { BODIES = 80, SIDE = 200 };

void work(int rounds) {
    cpSpace *space = cpSpaceNew();
    cpVect corners[] = {{0, 0}, {SIDE, 0}, {SIDE, SIDE}, {0, SIDE}};
    cpBody *bodies[BODIES];
    for (int at = 0; at < 4; at++)
        cpSpaceAddShape(space, cpSegmentShapeNew(cpSpaceGetStaticBody(space), corners[at], corners[(at + 1) % 4], 8));
    for (int at = 0; at < BODIES; at++) {
        cpBody *body = bodies[at] = cpSpaceAddBody(space, cpBodyNew(1, 30));
        cpFloat size = 8 + 6 * random_unit();
        cpBodySetPosition(body, cpv(20 + at % 9 * 20, 20 + at / 9 * 20));
        cpShape *shape = at % 2 ? cpCircleShapeNew(body, size / 2, cpvzero) : cpBoxShapeNew(body, size, size, 0);
        cpShapeSetFriction(cpSpaceAddShape(space, shape), 0.5);
    }
    for (int round = 0; round < rounds; round++) {
        cpSpaceSetGravity(space, cpvmult(cpvforangle(round / 100.0), 100));
        cpSpaceStep(space, 1 / 60.0);
        observe_double(cpBodyGetPosition(bodies[round % BODIES]).x);
    }
}

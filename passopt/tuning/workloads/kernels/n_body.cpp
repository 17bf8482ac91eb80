// Gravity: the forces summed over all pairs, and again through a Barnes-Hut tree.
#include "../harness.h"
#include "vector3.h"

constexpr int BODIES = 220, MOST_CELLS = 16 * BODIES, DEEPEST = 14;
constexpr double SOFTENING = 0.01, OPENING = 0.5, STEP = 0.002;

struct Body {
    Vector position, velocity, pull;
    double mass;
};

static Vector attraction(const Vector &gap) {
    double square = gap.dot(gap) + SOFTENING;
    return gap * (1 / (square * __builtin_sqrt(square)));
}

void sum_pairs(Body *bodies, int count) {
    for (int at = 0; at < count; at++) bodies[at].pull = {};
    for (int first = 0; first < count; first++)
        for (int second = first + 1; second < count; second++) {
            Vector pull = attraction(bodies[second].position - bodies[first].position);
            bodies[first].pull += pull * bodies[second].mass;
            bodies[second].pull -= pull * bodies[first].mass;
        }
}

class Tree {
  public:
    void build(const Body *bodies, int count);
    Vector pull_at(const Vector &position) const { return pull_of(cells[0], position); }

  private:
    struct Cell {
        Vector middle, moment;
        double half, mass;
        const Body *only;
        Cell *children[8];
    };
    void insert(Cell &cell, const Body &body, int depth);
    Cell &child_for(Cell &cell, const Vector &position);
    Vector pull_of(const Cell &cell, const Vector &position) const;

    Cell cells[MOST_CELLS];
    int used;
};

Tree::Cell &Tree::child_for(Cell &cell, const Vector &position) {
    bool east = position.x > cell.middle.x, north = position.y > cell.middle.y, up = position.z > cell.middle.z;
    Cell *&child = cell.children[east + 2 * north + 4 * up];
    if (!child) {
        REQUIRE(used < MOST_CELLS);
        child = &cells[used++];
        *child = {
            cell.middle + Vector{east - 0.5, north - 0.5, up - 0.5} * cell.half, {}, cell.half / 2, 0, nullptr, {}};
    }
    return *child;
}

void Tree::insert(Cell &cell, const Body &body, int depth) {
    bool empty = cell.mass == 0;
    cell.mass += body.mass;
    cell.moment += body.position * body.mass;
    if (empty || depth == DEEPEST) {
        cell.only = &body;
        return;
    }
    if (cell.only) insert(child_for(cell, cell.only->position), *cell.only, depth + 1);
    cell.only = nullptr;
    insert(child_for(cell, body.position), body, depth + 1);
}

void Tree::build(const Body *bodies, int count) {
    cells[0] = {{}, {}, 4, 0, nullptr, {}};
    used = 1;
    for (int at = 0; at < count; at++) insert(cells[0], bodies[at], 0);
}

Vector Tree::pull_of(const Cell &cell, const Vector &position) const {
    Vector gap = cell.moment * (1 / cell.mass) - position, pull{};
    if (cell.only || 4 * cell.half * cell.half < OPENING * gap.dot(gap)) return attraction(gap) * cell.mass;
    for (const Cell *child : cell.children)
        if (child) pull += pull_of(*child, position);
    return pull;
}

static Vector random_vector() { return Vector{random_unit(), random_unit(), random_unit()} * 2 - Vector{1, 1, 1}; }

void work(int rounds) {
    static Body bodies[BODIES];
    static Tree tree;
    for (int round = 0; round < rounds; round++) {
        if (round % 50 == 0)
            for (Body &body : bodies)
                body = {random_vector(), random_vector() * 0.3, {}, (0.1 + random_unit()) / BODIES};
        int count = BODIES - round % 3;
        sum_pairs(bodies, count);
        tree.build(bodies, count);
        for (int at = 0; at < count; at++)
            bodies[at].velocity += (bodies[at].pull + tree.pull_at(bodies[at].position)) * STEP;
        for (Body &body : bodies) body.position += body.velocity * STEP;
        observe_bytes(bodies, sizeof bodies);
    }
}

// Clipper joins, cuts and offsets ragged polygons.
#include <clipper.hpp>
#include <cmath>
#include "../harness.h"

using namespace ClipperLib;

static Paths random_islands(int count) {
    Paths islands(count);
    for (Path &island : islands) {
        int corners = 12 + random_below(30), x = random_below(100000), y = random_below(100000);
        for (int corner = 0; corner < corners; corner++) {
            double angle = 2 * M_PI * corner / corners, radius = 9000 + random_below(12000);
            island.emplace_back(x + static_cast<cInt>(radius * std::cos(angle)),
                                y + static_cast<cInt>(radius * std::sin(angle)));
        }
    }
    return islands;
}

static void observe_paths(const Paths &paths) {
    for (const Path &path : paths) observe_bytes(path.data(), path.size() * sizeof(IntPoint));
}

void work(int rounds) {
    static const ClipType operations[] = {ctIntersection, ctUnion, ctDifference, ctXor};
    for (int round = 0; round < rounds; round++) {
        Clipper clipper;
        ClipperOffset offset(2, 50);
        Paths clipped, grown;
        clipper.AddPaths(random_islands(10), ptSubject, true);
        clipper.AddPaths(random_islands(10), ptClip, true);
        REQUIRE(clipper.Execute(operations[round % 4], clipped, pftNonZero, pftNonZero));
        offset.AddPaths(clipped, round % 3 ? jtMiter : jtRound, etClosedPolygon);
        offset.Execute(grown, 600);
        observe_paths(clipped);
        observe_paths(grown);
    }
}

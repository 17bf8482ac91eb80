// Clips and offsets polygons in every way, and catches the library's exception.
#include <cstdio>

#include "clipper.hpp"

using namespace ClipperLib;

static Path scribble(unsigned state) {
    Path path;
    for (int n = 0; n < 25; n++) {
        state = state * 1103515245 + 12345;
        path.push_back(IntPoint((state >> 8) % 40 * 25, (state >> 20) % 40 * 25));
    }
    return path;
}

static void show(const Paths &paths) {
    double area = 0;
    for (const Path &path : paths) area += Area(path);
    std::printf("%zu %.1f\n", paths.size(), area);
}

int main() {
    for (int n = 0; n < 16; n++) {
        Clipper clipper(n % 2 * ioStrictlySimple);
        ClipperOffset offset;
        PolyTree tree;
        Paths clipped, grown;
        clipper.AddPath(scribble(n), ptSubject, true);
        clipper.AddPath(scribble(n + 50), ptSubject, false);
        clipper.AddPath(scribble(n + 100), ptClip, true);
        if (!clipper.Execute(ClipType(n % 4), tree, PolyFillType(n / 4))) return 1;
        ClosedPathsFromPolyTree(tree, clipped);
        CleanPolygons(clipped);
        show(clipped);
        offset.AddPaths(clipped, JoinType(n % 3), EndType(n % 5));
        offset.Execute(grown, 12);
        show(grown);
    }
    try {
        Clipper().AddPath(scribble(1), ptClip, false);
    } catch (const std::exception &error) {
        return std::puts(error.what()) < 0;
    }
    return 2;
}

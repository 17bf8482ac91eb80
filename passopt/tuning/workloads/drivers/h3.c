/* H3 finds the cells of points, their neighbours and outlines, and compacts their children. */
#include <h3api.h>
#include "../harness.h"

enum { DISK = 37, CHILDREN = 49 }; /* the cells within three steps, and those two resolutions down */

void work(int rounds) {
    for (int round = 0; round < rounds; round++) {
        LatLng point = {3 * random_unit() - 1.5, 6.2 * random_unit() - 3.1}, centre;
        H3Index cell, again, disk[DISK] = {0}, children[CHILDREN] = {0}, compact[CHILDREN] = {0};
        CellBoundary boundary;
        int resolution = 2 + random_below(11);
        int64_t count;
        REQUIRE(!latLngToCell(&point, resolution, &cell) && !cellToLatLng(cell, &centre));
        REQUIRE(!latLngToCell(&centre, resolution, &again) && again == cell);
        REQUIRE(!gridDisk(cell, 3, disk) && !cellToBoundary(cell, &boundary));
        REQUIRE(!cellToChildrenSize(cell, resolution + 2, &count) && !cellToChildren(cell, resolution + 2, children));
        REQUIRE(!compactCells(children, compact, count) && compact[0] == cell);
        observe_bytes(disk, sizeof disk);
        observe_bytes(boundary.verts, boundary.numVerts * sizeof *boundary.verts);
    }
}

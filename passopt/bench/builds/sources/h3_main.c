/* Points to cells and back, and cells to their children and back. Prints a checksum to compare between builds. */
#include <stdio.h>

#include "h3api.h"

int main(void) {
    unsigned long long sum = 0;
    for (int n = 0; n < 3000; n++) {
        LatLng point = {degsToRads(n * 37 % 1780 / 10.0 - 89), degsToRads(n * 91 % 3600 / 10.0 - 180)}, centre;
        H3Index cell, again, disk[19] = {0}, children[49] = {0}, compact[49] = {0};
        CellBoundary boundary;
        int resolution = n % 14;
        int64_t count;
        char text[17];
        if (latLngToCell(&point, resolution, &cell) || cellToLatLng(cell, &centre)) return 1;
        if (latLngToCell(&centre, resolution, &again) || again != cell) return 2;
        if (h3ToString(cell, text, sizeof text) || stringToH3(text, &again) || again != cell) return 3;
        if (cellToChildrenSize(cell, resolution + 2, &count) || cellToChildren(cell, resolution + 2, children)) return 4;
        if (compactCells(children, compact, count) || compact[0] != cell) return 5;
        if (gridDisk(cell, 2, disk) || cellToBoundary(cell, &boundary)) return 6;
        for (int i = 0; i < 19; i++) sum = sum * 31 + disk[i];
        for (int i = 0; i < boundary.numVerts; i++) sum = sum * 31 + (long long)(boundary.verts[i].lat * 1e9);
    }
    printf("%llx\n", sum);
    return 0;
}

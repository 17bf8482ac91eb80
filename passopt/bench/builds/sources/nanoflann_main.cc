// Finds neighbours in a fixed and a growing k-d tree, and checks them against a search of every point.
#include <array>
#include <cstdio>
#include <sstream>

#include <nanoflann.hpp>

template <typename T> struct Cloud {
    std::vector<std::array<T, 3>> points;
    size_t kdtree_get_point_count() const { return points.size(); }
    T kdtree_get_pt(size_t point, size_t axis) const { return points[point][axis]; }
    template <typename Box> bool kdtree_get_bbox(Box &) const { return false; }
};

template <typename T, typename Tree> static bool finds_nearest(const Tree &tree, const Cloud<T> &cloud) {
    const T place[3] = {300, 500, 700};
    T distances[4], least = 1e9;
    size_t found[4];
    nanoflann::KNNResultSet<T> nearest(4);
    nearest.init(found, distances);
    tree.findNeighbors(nearest, place, {});
    for (const auto &point : cloud.points) {
        T sum = 0;
        for (int axis = 0; axis < 3; axis++) sum += (point[axis] - place[axis]) * (point[axis] - place[axis]);
        least = std::min(least, sum);
    }
    std::vector<std::pair<size_t, T>> near;
    nanoflann::RadiusResultSet<T> within(20000, near);
    tree.findNeighbors(within, place, {});
    std::sort(near.begin(), near.end(), nanoflann::IndexDist_Sorter());
    std::printf("%zu %zu %zu\n", found[0], found[3], near.size());
    return distances[0] == least && near.at(0).second == least;
}

template <typename T> static Cloud<T> scattered(unsigned state) {
    Cloud<T> cloud{std::vector<std::array<T, 3>>(2000)};
    for (auto &point : cloud.points)
        for (T &coordinate : point) coordinate = ((state = state * 1103515245 + 12345) >> 16) % 1000;
    return cloud;
}

int main(int count, char **) {
    if (count > 5) return 3;
    auto coarse = scattered<float>(1);
    auto fine = scattered<double>(2);
    using namespace nanoflann;
    KDTreeSingleIndexAdaptor<L2_Simple_Adaptor<float, Cloud<float>>, Cloud<float>, 3> fixed(3, coarse);
    KDTreeSingleIndexDynamicAdaptor<L2_Adaptor<double, Cloud<double>>, Cloud<double>> growing(3, fine);
    std::stringstream saved;
    fixed.buildIndex();
    fixed.saveIndex(saved);
    fixed.loadIndex(saved);
    return !(finds_nearest(fixed, coarse) && finds_nearest(growing, fine));
}

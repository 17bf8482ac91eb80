// Instantiates the constraint solver, on boxes in a row.
#include <kiwi/kiwi.h>

std::vector<double> layout(const std::vector<double> &widths, double room) {
    kiwi::Solver solver;
    std::vector<kiwi::Variable> edges(widths.size() + 1);
    solver.addConstraint(edges.front() == 0);
    for (size_t i = 0; i < widths.size(); i++) {
        solver.addConstraint(edges[i + 1] >= edges[i] + 1);
        solver.addConstraint((edges[i + 1] - edges[i] == widths[i]) | kiwi::strength::weak);
    }
    solver.addEditVariable(edges.back(), kiwi::strength::strong);
    solver.suggestValue(edges.back(), room);
    solver.updateVariables();
    solver.removeEditVariable(edges.back());
    std::vector<double> places;
    for (const kiwi::Variable &edge : edges) places.push_back(edge.value());
    return places;
}

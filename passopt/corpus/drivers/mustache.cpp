// Instantiates the parser and the renderer of templates.
#include <kainjow/mustache.hpp>

#include <stdexcept>

using namespace kainjow::mustache;

std::string page(const std::string &text, const std::vector<std::string> &names) {
    mustache layout(text);
    if (!layout.is_valid()) throw std::invalid_argument(layout.error_message());
    data rows(data::type::list);
    for (const std::string &name : names) rows.push_back(data("name", name));
    return layout.render(data("rows", rows));
}

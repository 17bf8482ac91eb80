// Instantiates the parser, the printer, JSON Patch and one binary format.
#include <nlohmann/json.hpp>

using nlohmann::json;

json parse(const std::string &text) { return json::parse(text); }
std::string print(const json &document) { return document.dump(2); }
json difference(const json &before, const json &after) { return json::diff(before, after); }
json patched(const json &document, const json &patch) { return document.patch(patch); }
json flattened(const json &document) { return document.flatten(); }
std::vector<std::uint8_t> pack(const json &document) { return json::to_msgpack(document); }

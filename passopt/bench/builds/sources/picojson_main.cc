// Parses a document, changes it, and checks that its text parses to the same again from a stream.
#include <cstdio>
#include <sstream>

#include <picojson.h>

int main() {
    picojson::value document, again;
    std::string error = picojson::parse(document, R"({"name": "caf\u00e9", "sizes": [1, -2, 3.25e2], "open": true})");
    picojson::object &members = document.get<picojson::object>();
    if (!error.empty() || members.size() > 5 || document.get("sizes").get(2).get<double>() != 325) return 1;
    members["lines"] = picojson::value(picojson::array(2, picojson::value("High\tStreet")));
    members.erase("open");
    std::puts(document.serialize(true).c_str());
    std::stringstream text;
    text << document;
    if (!(text >> again) || again != document) return 2;
    try {
        return again.get("name").get<bool>() + 3;
    } catch (const std::runtime_error &) {
        return picojson::parse(again, "[1, 2").empty();
    }
}

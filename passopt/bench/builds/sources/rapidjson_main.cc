// Parses a document, changes it through a pointer, and checks that its text parses to the same again.
#include <cstdio>

#include <rapidjson/document.h>
#include <rapidjson/pointer.h>
#include <rapidjson/prettywriter.h>
#include <rapidjson/stringbuffer.h>

using namespace rapidjson;

int main() {
    Document document, again;
    document.Parse(R"({"name": "caf\u00e9", "sizes": [1, -2, 3.25e2, 12345678901], "open": true, "owner": null})");
    if (document.HasParseError() || document.MemberCount() > 5 || document["sizes"][2].GetDouble() != 325) return 1;
    Pointer("/address/lines/0").Set(document, "High Street");
    Pointer("/owner").Erase(document);
    StringBuffer text;
    PrettyWriter<StringBuffer> writer(text);
    document.Accept(writer);
    std::puts(text.GetString());
    if (again.Parse(text.GetString()) != document) return 2;
    return again.Parse("[1, 2").GetParseError() != kParseErrorArrayMissCommaOrSquareBracket;
}

// Instantiates variants, smart pointers, function objects and deques, on a calculator with virtual nodes.
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>

using Value = std::variant<long, std::string>;
using Scope = std::map<std::string, Value>;
using Operation = std::function<Value(const Value &, const Value &)>;

struct Node {
    virtual ~Node() = default;
    virtual Value value(const Scope &scope) const = 0;
};

struct Word : Node {
    std::string text;
    explicit Word(std::string word) : text(std::move(word)) {}
    Value value(const Scope &scope) const override {
        if (text.find_first_not_of("0123456789") == std::string::npos) return std::stol(text);
        auto found = scope.find(text);
        return found == scope.end() ? Value(text) : found->second;
    }
};

struct Binary : Node {
    Operation operation;
    std::shared_ptr<Node> left, right;
    Value value(const Scope &scope) const override { return operation(left->value(scope), right->value(scope)); }
};

std::string shown(const Value &value) {
    return value.index() ? std::get<std::string>(value) : std::to_string(std::get<long>(value));
}

std::shared_ptr<Node> prefix(std::deque<std::string> &words) {
    static const std::map<std::string, Operation> operations = {
        {"+", [](const Value &a, const Value &b) -> Value { return std::get<long>(a) + std::get<long>(b); }},
        {"<", [](const Value &a, const Value &b) -> Value { return std::min(a, b); }},
        {"&", [](const Value &a, const Value &b) -> Value { return shown(a) + shown(b); }},
    };
    if (words.empty()) throw std::runtime_error("an operand is missing");
    std::string word = std::move(words.front());
    words.pop_front();
    if (!operations.count(word)) return std::make_unique<Word>(word);
    auto node = std::make_shared<Binary>();
    node->operation = operations.at(word);
    node->left = prefix(words);
    node->right = prefix(words);
    return node;
}

std::optional<std::string> calculate(const std::string &line, Scope &scope) {
    std::deque<std::string> words(1);
    for (char letter : line) {
        if (letter == ' ') words.emplace_back();
        else words.back() += letter;
    }
    try {
        return shown(scope["last"] = prefix(words)->value(scope));
    } catch (const std::bad_variant_access &) {
        return std::nullopt;
    }
}

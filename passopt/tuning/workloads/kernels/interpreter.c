/* Random expressions, compiled to a stack machine's bytecode, run, and checked by walking the tree. */
#include "../harness.h"

enum { VARIABLES = 8, MOST_NODES = 4096, STATEMENTS = 12, REPEATS = 60, CHECK_EVERY = 6 };
typedef enum {
    PUSH,
    LOAD,
    ADD,
    SUBTRACT,
    MULTIPLY,
    XOR,
    AND,
    SHIFT,
    LESS,
    MODULO,
    CHOOSE,
    STORE,
    JUMP,
    JUMP_IF_ZERO,
    HALT
} Op;
typedef struct Node {
    Op op;
    uint32_t value;
    struct Node *left, *right, *condition;
} Node;

static Node nodes[MOST_NODES];
static int node_count;

static Node *random_tree(int depth) {
    Node *node = &nodes[node_count++];
    if (depth == 0 || random_below(6) == 0) {
        *node = random_below(3) ? (Node){.op = LOAD, .value = random_below(VARIABLES)}
                                : (Node){.op = PUSH, .value = random_below(60000)};
        return node;
    }
    node->op = ADD + random_below(CHOOSE - ADD + 1);
    node->left = random_tree(depth - 1);
    node->right = random_tree(depth - 1);
    node->condition = node->op == CHOOSE ? random_tree(depth / 2) : NULL;
    return node;
}

uint32_t evaluate(const Node *node, const uint32_t *variables) {
    if (node->op == PUSH) return node->value;
    if (node->op == LOAD) return variables[node->value];
    if (node->op == CHOOSE)
        return evaluate(evaluate(node->condition, variables) & 1 ? node->left : node->right, variables);
    uint32_t left = evaluate(node->left, variables), right = evaluate(node->right, variables);
    switch (node->op) {
    case ADD: return left + right;
    case SUBTRACT: return left - right;
    case MULTIPLY: return left * (right | 1);
    case XOR: return left ^ right;
    case AND: return left & right;
    case SHIFT: return left >> (right & 7);
    case LESS: return left < right;
    default: return left % (right | 1);
    }
}

static int emit(uint8_t *code, int at, Op op, uint32_t operand) {
    code[at] = op;
    code[at + 1] = operand & 255;
    code[at + 2] = operand >> 8;
    return at + 3;
}

int compile(const Node *node, uint8_t *code, int at) {
    if (node->op == PUSH || node->op == LOAD) return emit(code, at, node->op, node->value);
    if (node->op == CHOOSE) {
        int test = compile(node->condition, code, at), skip = compile(node->left, code, test + 3);
        int end = compile(node->right, code, skip + 3);
        emit(code, test, JUMP_IF_ZERO, skip + 3);
        emit(code, skip, JUMP, end);
        return end;
    }
    at = compile(node->right, code, compile(node->left, code, at));
    code[at] = node->op;
    return at + 1;
}

typedef struct {
    const uint8_t *code;
    int next, depth;
    uint32_t stack[64], variables[VARIABLES];
} Machine;

static uint32_t operand(Machine *machine) {
    machine->next += 2;
    return machine->code[machine->next - 2] | machine->code[machine->next - 1] << 8;
}
static void push(Machine *machine, uint32_t value) { machine->stack[machine->depth++] = value; }
static uint32_t pop(Machine *machine) { return machine->stack[--machine->depth]; }

#define BINARY(op, result)                                                                                             \
    case op: right = pop(machine), left = pop(machine), push(machine, result); break

void execute(Machine *machine) {
    uint32_t left, right;
    for (machine->next = 0;;) switch (machine->code[machine->next++]) {
        case PUSH: push(machine, operand(machine)); break;
        case LOAD: push(machine, machine->variables[operand(machine)]); break;
        case STORE: left = operand(machine), machine->variables[left] += pop(machine) + 1; break;
        case JUMP: machine->next = operand(machine); break;
        case JUMP_IF_ZERO:
            left = operand(machine);
            if (!(pop(machine) & 1)) machine->next = left;
            break;
            BINARY(ADD, left + right);
            BINARY(SUBTRACT, left - right);
            BINARY(MULTIPLY, left * (right | 1));
            BINARY(XOR, left ^ right);
            BINARY(AND, left & right);
            BINARY(SHIFT, left >> (right & 7));
            BINARY(LESS, left < right);
            BINARY(MODULO, left % (right | 1));
        default: return;
        }
}

void work(int rounds) {
    static uint8_t code[8 * MOST_NODES];
    for (int round = 0; round < rounds; round++) {
        Node *statements[STATEMENTS];
        Machine machine = {.code = code};
        int length = node_count = 0;
        for (int at = 0; at < STATEMENTS; at++) {
            statements[at] = random_tree(4);
            length = emit(code, compile(statements[at], code, length), STORE, at % VARIABLES);
        }
        code[length] = HALT;
        for (int at = 0; at < VARIABLES; at++) machine.variables[at] = random_word();
        for (int repeat = 0; repeat < REPEATS; repeat++) {
            uint32_t expected[VARIABLES];
            int checked = repeat % CHECK_EVERY == 0;
            for (int at = 0; at < VARIABLES; at++) expected[at] = machine.variables[at];
            for (int at = 0; checked && at < STATEMENTS; at++)
                expected[at % VARIABLES] += evaluate(statements[at], expected) + 1;
            execute(&machine);
            for (int at = 0; checked && at < VARIABLES; at++) REQUIRE(expected[at] == machine.variables[at]);
        }
        observe_bytes(machine.variables, sizeof machine.variables);
    }
}

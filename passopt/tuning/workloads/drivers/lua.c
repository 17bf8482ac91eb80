/* Lua runs a script that counts words, sorts, and calls small closures. */
#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include "../harness.h"

static const char SCRIPT[] =
    "local text = ...\n"
    "local counts, words = {}, {}\n"
    "for word in text:gmatch('%a+') do\n"
    "  if not counts[word] then words[#words + 1] = word end\n"
    "  counts[word] = (counts[word] or 0) + 1\n"
    "end\n"
    "table.sort(words, function(a, b) return counts[a] > counts[b] or counts[a] == counts[b] and a < b end)\n"
    "local function steps(n) if n == 1 then return 0 end return 1 + steps(n % 2 == 0 and n // 2 or 3 * n + 1) end\n"
    "local sum = 0\n"
    "for rank, word in ipairs(words) do sum = sum + steps(rank + word:byte()) * #(word .. rank) end\n"
    "return sum";

void work(int rounds) {
    static char text[6000];
    lua_State *state = luaL_newstate();
    REQUIRE(state);
    luaL_requiref(state, "_G", luaopen_base, 1);
    luaL_requiref(state, "string", luaopen_string, 1);
    luaL_requiref(state, "table", luaopen_table, 1);
    REQUIRE(luaL_loadstring(state, SCRIPT) == LUA_OK);
    for (int round = 0; round < rounds; round++) {
        fill_prose(text, sizeof text);
        lua_pushvalue(state, -1);
        lua_pushlstring(state, text, sizeof text);
        REQUIRE(lua_pcall(state, 1, 1, 0) == LUA_OK);
        observe(lua_tointeger(state, -1));
        lua_pop(state, 1);
    }
    lua_close(state);
}

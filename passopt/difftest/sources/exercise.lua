-- Prints the results of many parts of the interpreter, and nothing that depends on addresses or hash order.
local state = 1
local function random(limit) state = (state * 1103515245 + 12345) % 2147483648; return state // 7 % limit + 1 end

local numbers = {}
for at = 1, 3000 do numbers[at] = random(100000) end
table.sort(numbers, function(a, b) return a > b end)
table.insert(numbers, 5, -1); table.remove(numbers, 9)
print(table.concat(table.move(numbers, 1, 12, 3, {0, 0}), " "), select("#", table.unpack(numbers, 1, 200)))

for _, a in ipairs{7, -7, 0.5, -2.25, math.maxinteger, math.mininteger, 1e308} do
  for _, b in ipairs{3, -3, 1.5, 64} do print(a + b, a - b, a * b, a / b, a // b, a % b, a < b, a <= b, a == b) end
end
print(5 & 3, 5 | 9, 5 ~ 6, ~5, 1 << 62, -1 >> 3, 2 ^ 10, "10" + 5, tonumber("z", 36), tonumber("0x1p4"), tonumber("1e"))
print(math.floor(-3.5), math.fmod(-7, 3), math.tointeger(8.0), math.ult(1, -1), math.sqrt(2), math.max(3, 9.5, 2))

local text = ("the quick (brown (fox)) jumps over 13 lazy dogs; "):rep(40)
print(text:gsub("%f[%w](%w)(%w*)", function(a, b) return b .. a:upper() end))
print(text:find("%b()"), text:match("(%d+)%s+(%a-)s;"), text:reverse():sub(-20), text:byte(3, 6))
print(("%5d|%-8s|%.3f|%q|%x|%g|%a"):format(42, "left", math.pi, "a\n\0b", 255, 1e20, 0.75))
print(string.unpack("<i3>I2zs1d", string.pack("<i3>I2zs1d", -70000, 513, "zero", "counted", 1.25)))
print(utf8.char(72, 228, 8364, 128512), utf8.len("häß€"), utf8.offset("häß€", 3), utf8.codepoint("häß€", 1, -1))

local counts, keys = {}, {}
for word in text:gmatch("%a+") do counts[word] = (counts[word] or 0) + 1 end
for at = 1, 500 do counts["key" .. random(90)] = at % 5 > 0 and at or nil end
for key, count in pairs(counts) do keys[#keys + 1] = key .. "=" .. count end
table.sort(keys); print(table.concat(keys, ","))

local Vector = {}
Vector.__index = Vector
local function vector(x) return setmetatable({x = x}, Vector) end
Vector.__add = function(a, b) return vector(a.x + b.x) end
Vector.__lt = function(a, b) return a.x < b.x end
Vector.__concat = function(a, b) return tostring(a) .. tostring(b) end
Vector.__tostring = function(a) return "<" .. a.x .. ">" end
Vector.__call = function(a, ...) return a.x, ... end
Vector.__close = function(a) print("closed", a) end
do local held <close> = vector(1) + vector(2); print(held .. vector(4), held < vector(9), held(5, 6)) end

local squares = coroutine.wrap(function() for at = 1, 5 do pcall(coroutine.yield, at * at) end error("done", 0) end)
for _ = 1, 6 do print(pcall(squares)) end
for _, code in ipairs{
  "return 1 +", "local t = {}; t.a.b = 1", "return #5", "goto nowhere", "return 1 // 0", "x = 'a\\q'", "return {} < {}",
  "local n = 0; for i = 10, 1, -3 do n = n + i end; repeat n = n - 1 until n < 5 and n % 2 == 0; return n",
  "local function f(n, s) if n == 0 then return s end return f(n - 1, s + n) end return f(20000, 0)",
  "local i = 0; ::again:: i = i + 1; if i < 9 or not i then goto again end; return [==[long]==] .. i",
} do
  local chunk, problem = load(code, "=code")
  if chunk then print(pcall(load(string.dump(chunk), "=dump", "b"))) else print(problem) end
end

for _, mode in ipairs{"generational", "incremental"} do
  collectgarbage(mode)
  local weak, finalised = setmetatable({}, {__mode = "k"}), 0
  for at = 1, 5000 do weak[setmetatable({}, {__gc = function() finalised = finalised + 1 end})] = {tostring(at)} end
  collectgarbage(); collectgarbage()
  print(mode, next(weak), finalised)
end

-- usage: luajit embed.lua FILE... > embedded.c
-- Writes the C source of tp_embedded, which gives the text of each file by its path below kernels/.
print('#include "base/base.h"\n')
for i, path in ipairs(arg) do
  local file = assert(io.open(path, "rb"))
  local bytes = file:read("*a"):gsub(".", function(c) return c:byte() .. (c == "\n" and ",\n" or ",") end)
  file:close()
  print(("static const unsigned char file%d[] = {%s0};"):format(i, bytes))
end
print("\nconst char *tp_embedded(const char *name) {")
for i, path in ipairs(arg) do
  print(("    if (!strcmp(name, %q)) return (const char *)file%d;"):format(path:gsub("^kernels/", ""), i))
end
print("    return NULL;\n}")

std = "luajit"
max_line_length = 120
self = false
-- The key of a message is its code: 212 is an unused argument, which a leading underscore excuses.
ignore = { "212/_.*" }
files["spec"] = { std = "+busted" }

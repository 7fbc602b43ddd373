-- Runs busted in this process.
table.insert(arg, 1, "--ignore-lua")
require("busted.runner")({ standalone = false })

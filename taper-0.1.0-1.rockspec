rockspec_format = "3.0"
package = "taper"
version = "0.1.0-1"
-- `luarocks make` builds the checkout that it runs in; `make rockspec` writes a copy of this file with a full URL.
source = { url = "git+file://." }
description = {
  summary = "A LuaJIT runtime for training neural networks in low precision",
  detailed = "Tensors, autograd, HiFloat8 and FP8, and a compiler that fuses a whole training step, for CUDA and CPUs.",
}
supported_platforms = { "linux" }
-- LuaJIT and the libraries come from the system; the build fetches those that are missing.
dependencies = { "lua == 5.1" }
build = {
  type = "make",
  variables = { CFLAGS = "$(CFLAGS)", WERROR = "" },
  install_target = "install-lua",
  install_variables = { BINDIR = "$(BINDIR)", LUADIR = "$(LUADIR)", LUALIBDIR = "$(LIBDIR)" },
}

---@meta
-- What lua-language-server cannot know: C declares the fields of cdata.

---@class ffi.cdata*
---@field [any] any

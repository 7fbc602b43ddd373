-- Loaded once, before any spec: the FFI keeps the first metatype, so the library must not be reloaded.
require "taper"

-- The examples of a user's suite are part of ours.
for _, name in ipairs({ "norm", "tensor_core" }) do
  setfenv(assert(loadfile("examples/" .. name .. "_spec.lua")), getfenv(1))()
end

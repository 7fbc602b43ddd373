-- The example of a user's suite is part of ours.
setfenv(assert(loadfile("examples/norm_spec.lua")), getfenv(1))()

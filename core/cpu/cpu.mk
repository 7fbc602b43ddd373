# The pool's threads run this library's code until the process ends, so it must never be unloaded.
LIBS += -Wl,-z,nodelete

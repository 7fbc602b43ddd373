# libedit is opened when the REPL starts on a terminal.
PACKAGES += libedit-dev libedit2

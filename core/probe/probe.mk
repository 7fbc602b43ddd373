PACKAGES += libedit-dev libedit2

.PHONY: reference
reference: all
	$(TAPER) tools/reference.lua docs/reference.md

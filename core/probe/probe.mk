PACKAGES += libedit-dev libedit2

.PHONY: reference
reference: all
	$(TAPER) core/make/reference.lua docs/reference.md

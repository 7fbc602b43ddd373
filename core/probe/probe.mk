PACKAGES += libedit-dev libedit2

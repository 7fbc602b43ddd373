-- Rounding to nearest, which is what the loop does unless a method rounds in its own way. It needs no calibration.

---@type taper.quantization.Method
return {}

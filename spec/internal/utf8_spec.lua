local utf8 = require "taper.internal.utf8"

describe("UTF-8", function()
  it("is repaired as Python does: one U+FFFD for a character cut short, and one for each other byte", function()
    for bytes, wanted in pairs({
      ["a\240\159\152b\226\130"] = "a?b?",
      ["\237\160\128"] = "???", -- a surrogate
      ["\192\175\224\128\175"] = "?????", -- overlong
      ["\244\144\128\128é"] = "????é", -- past U+10FFFF
    }) do
      assert.equal(wanted, (utf8.repair(bytes):gsub(utf8.REPLACEMENT, "?")))
    end
  end)

  it("has widths, boundaries and controls", function()
    assert.equal(6, utf8.width("a世界e\u{301}"))
    for from, boundary in pairs({ [0] = 1, [2] = 4, [4] = 4, [9] = 5 }) do
      assert.equal(boundary, utf8.boundary("世a", from))
    end
    assert.equal("é\\027[\\155\\000", utf8.printable("é\27[\u{9b}\0"))
  end)
end)

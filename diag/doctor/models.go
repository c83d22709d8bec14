package doctor

import (
	"cmp"
	"regexp"

	"github.com/peerlane/peerlane/p2p"
)

// A model is what the product of a GPU means for peer-to-peer.
type model int

const (
	modelUnknown model = iota
	// modelAble is a data-centre or workstation GPU, Turing or later, on PCIe.
	modelAble
	modelConsumer
	modelTooOld
	// modelCoherent is joined to its CPU by C2C.
	modelCoherent
	// modelUnified has no memory but the host's.
	modelUnified
	// modelEither is a chip that is sold as both modelConsumer and modelAble.
	modelEither
)

const vendorNVIDIA = 0x10de

// chips holds NVIDIA's device IDs, which come in blocks, one for each chip. The first
// match counts. The coherent ones are those that the driver calls self-hosted.
var chips = []struct {
	first, last uint16
	model       model
}{
	{0x0001, 0x1dff, modelTooOld},   // up to Volta
	{0x1e00, 0x1fff, modelEither},   // TU102 to TU117
	{0x2080, 0x20ff, modelEither},   // GA100
	{0x2180, 0x227f, modelEither},   // TU116, GA102
	{0x2300, 0x233f, modelAble},     // GH100
	{0x2340, 0x237f, modelCoherent}, // GH200
	{0x2400, 0x25ff, modelEither},   // GA103 to GA107
	{0x2680, 0x28ff, modelEither},   // AD102 to AD107
	{0x2900, 0x293f, modelAble},     // GB100
	{0x2940, 0x297f, modelCoherent}, // GB200
	{0x2980, 0x29bf, modelAble},     // GB102
	{0x2b00, 0x2b7f, modelUnified},  // Jetson Thor
	{0x2b80, 0x2c7f, modelEither},   // GB202, GB203
	{0x2d00, 0x2dff, modelEither},   // GB206, GB207
	{0x2e00, 0x2e7f, modelUnified},  // GB10
	{0x2f00, 0x2f7f, modelEither},   // GB205
	{0x31a1, 0x31a1, modelCoherent}, // GB300
	{0x3180, 0x31bf, modelAble},     // GB110
	{0x31c0, 0x31ff, modelCoherent}, // GB300
}

func modelByID(id uint16) model {
	for _, c := range chips {
		switch {
		case id < c.first || id > c.last:
		case c.model != modelEither:
			return c.model
		case id%0x40 >= 0x30:
			// The last 16 of every 64 IDs go to the professional boards.
			return modelAble
		default:
			return modelConsumer
		}
	}
	return modelUnknown
}

// products recognises names as pci.ids and the driver spell them:
// "GV100GL [Tesla V100 PCIe 32GB]" and "Tesla V100-PCIE-32GB". The first match counts.
var products = []struct {
	name  *regexp.Regexp
	model model
}{
	{words(`(?i:GeForce)`), modelConsumer},
	{words(`(G|G[TFKMPV]|NV)\d{2,3}[A-Z]*|V100S?|P100|P40|(Tesla|Quadro|GRID) [CKMP]\d+[A-Za-z]*|TITAN (V|Xp?)`), modelTooOld},
	{words(`TITAN|CMP`), modelConsumer},
	{words(`GB10|GB[12]0B|Jetson|Orin|Thor`), modelUnified},
	{words(`GH200|GB[23]00`), modelCoherent},
	{words(`[AH][18]00[A-Z]?|H200?|B[123]00|A(2|10[GM]?|16|30X?|40)|L(2|4|20|40[GS]?)|T4G?|T(400|600|1000)|` +
		`(TU|GA|AD|GB)\d{3}GLM?|Quadro (RTX|T\d+)|RTX (A\d+|PRO|\d{3,4}E? (SFF )?Ada)`), modelAble},
}

func words(pattern string) *regexp.Regexp { return regexp.MustCompile(`\b(` + pattern + `)\b`) }

func modelByName(name string) model {
	for _, p := range products {
		if p.name.MatchString(name) {
			return p.model
		}
	}
	return modelUnknown
}

// modelOf judges a GPU by its ID, its name or both. Either can rule it out.
func modelOf(d p2p.Device) model {
	if d.Vendor != 0 && d.Vendor != vendorNVIDIA {
		return modelUnknown
	}
	byName, byID := modelByName(d.Model), modelUnknown
	if d.Vendor == vendorNVIDIA {
		byID = modelByID(d.ID)
	}
	if byName == modelAble {
		return cmp.Or(byID, byName)
	}
	return cmp.Or(byName, byID)
}

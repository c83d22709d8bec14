package safetensors

import (
	"testing"

	"github.com/peerlane/peerlane/tests/standin"
)

func TestMain(m *testing.M) { standin.Main(m) }

func TestLoadsWithoutTheModule(t *testing.T) { CheckWithoutModule(t, t.TempDir()) }

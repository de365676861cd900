package bench

import (
	"fmt"
	"image/color"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgimg"
)

// drawChart gives each client a row, because lines on one plot hide each other.
func drawChart(t *testing.T, path string) {
	plot.DefaultFont = font.Font{Typeface: "Liberation", Variant: "Sans"}
	clients := []client{defaultClient, retryablehttpClient}
	columns := []struct {
		name, title string
		endSecond   int
	}{
		{"restart-14s", "a 14s restart", 38},
		{"overload", "a 10s overload", 88},
	}

	plots := make([][]*plot.Plot, len(clients))
	for row, c := range clients {
		for col, column := range columns {
			sim := findScenario(column.name).simulate(t, c, 0, 0)
			p := newPanel(t, sim, column.endSecond, row == 0 && col == 1)
			p.Title.Text = fmt.Sprintf("%s, %s: %.0f%% of calls failed", c.name, column.title, 100*sim.failureRate())
			p.Title.TextStyle.Font.Size = 14
			p.X.Label.Text, p.Y.Label.Text = "time (s)", "rate / normal call rate"
			plots[row] = append(plots[row], p)
		}
	}

	image := vgimg.NewWith(vgimg.UseWH(10*vg.Inch, 5.5*vg.Inch), vgimg.UseDPI(110))
	const pad = 2 * vg.Millimeter
	tiles := draw.Tiles{Rows: len(clients), Cols: len(columns), PadX: 2 * pad, PadY: 3 * pad, PadTop: pad, PadBottom: pad, PadLeft: pad, PadRight: 2 * pad}
	for row, canvases := range plot.Align(plots, tiles, draw.New(image)) {
		for col, canvas := range canvases {
			plots[row][col].Draw(canvas)
		}
	}
	file, err := os.Create(path)
	require.NoError(t, err)
	_, err = vgimg.PngCanvas{Canvas: image}.WriteTo(file)
	require.NoError(t, err)
	require.NoError(t, file.Close())
}

func newPanel(t *testing.T, sim *simulation, endSecond int, legend bool) *plot.Plot {
	const maxY = 6
	newStepLine := func(points plotter.XYs) *plotter.Line {
		l, err := plotter.NewLine(points)
		require.NoError(t, err)
		l.StepStyle = plotter.PostStep
		return l
	}
	newRateSeries := func(times []time.Duration) *plotter.Line {
		points := make(plotter.XYs, endSecond+1)
		counts := append(countPerSecond(times), make([]float64, endSecond+1)...)
		for second := range points {
			points[second] = plotter.XY{X: float64(second), Y: counts[second] / sim.rate}
		}
		return newStepLine(points)
	}
	var successes []time.Duration
	for _, c := range sim.calls {
		if c.succeeded {
			successes = append(successes, c.end)
		}
	}

	fault := newStepLine(plotter.XYs{{X: faultStart.Seconds(), Y: maxY}, {X: (faultStart + sim.faultDuration).Seconds(), Y: maxY}})
	fault.FillColor, fault.Width = color.Gray{Y: 235}, 0
	successRate := newRateSeries(successes)
	successRate.FillColor, successRate.Width = color.RGBA{R: 140, G: 195, B: 235, A: 255}, 0
	attemptRate := newRateSeries(sim.attempts)
	attemptRate.Color, attemptRate.Width = color.RGBA{R: 200, G: 70, A: 255}, vg.Points(1.4)

	p := plot.New()
	p.Add(fault, successRate, attemptRate)
	p.Y.Min, p.Y.Max = 0, maxY
	p.Y.Tick.Marker = plot.ConstantTicks{{Value: 0, Label: "0"}, {Value: 1, Label: "1×"}, {Value: 3, Label: "3×"}, {Value: 5, Label: "5×"}}
	if legend {
		p.Legend.Top, p.Legend.Left, p.Legend.TextStyle.Font.Size = true, false, 11
		p.Legend.Add("successful calls", successRate)
		p.Legend.Add("attempts", attemptRate)
		p.Legend.Add("fault", fault)
	}
	return p
}

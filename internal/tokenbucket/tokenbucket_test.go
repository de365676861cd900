package tokenbucket_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry/internal/tokenbucket"
)

func TestDepositWithdrawAndRefill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b tokenbucket.Bucket
		const reserve = 50
		assertBalance := func(expected float64, message string) { assert.InDelta(t, expected, b.Balance(reserve), 1e-6, message) }

		b.Deposit(100, reserve)
		assertBalance(50, "deposits before the first withdrawal are ignored")
		for range 50 {
			require.True(t, b.Withdraw(reserve))
		}
		assert.False(t, b.Withdraw(reserve))
		for range 10 {
			b.Deposit(0.1, reserve)
		}
		assert.True(t, b.Withdraw(reserve), "10 deposits of 0.1 allow one withdrawal")

		time.Sleep(20 * time.Second)
		assertBalance(2, "one token is refilled per 10s")
		b.Deposit(100, reserve)
		time.Sleep(20 * time.Second)
		assertBalance(102, "refills stop at the reserve")
		b.Deposit(1e6, reserve)
		assertBalance(500, "the capacity is 10 times the reserve")
	})
}

func TestWithdrawShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b tokenbucket.Bucket
		const share, reserve = 2, 50
		withdrawAll := func(idleTime time.Duration) (n int) {
			for b.WithdrawShare(share, reserve, idleTime) {
				n++
			}
			return n
		}
		assert.Equal(t, 2, withdrawAll(time.Minute))
		b.Deposit(12, reserve)
		assert.Equal(t, 12, withdrawAll(time.Minute), "deposits are available in addition to share")
		for range 20 {
			require.True(t, b.Withdraw(reserve))
		}
		time.Sleep(9 * time.Second)
		assert.Zero(t, withdrawAll(time.Minute))
		time.Sleep(time.Second)
		assert.Zero(t, withdrawAll(time.Second), "with idleTime below 10s, refills stay reserved")
		assert.Equal(t, 1, withdrawAll(time.Minute), "with idleTime of at least 10s, the refilled token is available")
	})
}

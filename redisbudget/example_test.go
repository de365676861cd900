package redisbudget_test

import (
	"log/slog"
	"net/http"

	"github.com/redis/go-redis/v9"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/redisbudget"
)

func ExampleNew() {
	rdb := redis.NewClient(&redis.Options{Addr: "localhost:6379"})
	defer rdb.Close()

	budget := redisbudget.New(rdb)
	budget.OnFallback = func(err error) { slog.Warn("retry budget", "shared", err == nil, "err", err) }
	client := &http.Client{Transport: &httpretry.Transport{Policy: httpretry.Policy{Budget: budget}}}
	defer client.CloseIdleConnections()
}

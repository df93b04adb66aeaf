import { createServer } from "node:http"
import { loadCart, total } from "./cart.ts"

const dollars = (cents: number) => `$${(cents / 100).toFixed(2)}`
const text = (value: string) => value.replaceAll("&", "&amp;").replaceAll("<", "&lt;")

createServer(async (_, response) => {
  const items = await loadCart()
  const rows = items.map((item) => `<li>${item.quantity} × ${text(item.name)} at ${dollars(item.cents)}</li>`)
  response.setHeader("Content-Type", "text/html; charset=utf-8")
  response.end(`<!doctype html><title>Shop</title><body style="font: 20px sans-serif; margin: 2rem">
    <h1>Your cart</h1><ul>${rows.join("")}</ul><p>Total: <b role="status">${dollars(total(items))}</b></p>`)
}).listen(Number(process.env.PORT ?? 4173), "127.0.0.1")

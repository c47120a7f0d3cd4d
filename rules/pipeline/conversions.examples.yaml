# yaml-language-server: $schema=../../schemas/examples.json
examples:
  a valid install:
    record: &valid
      conversion_id: conv-1
      click_id: click-1
      occurred_at: 1767225600000
      device: {ip: 203.0.113.7}
      type: install
      platform: ios
  a valid purchase:
    record: {<<: *valid, type: purchase, amount: 19.99, currency: eur}
  a purchase without an amount:
    record: {<<: *valid, type: purchase, currency: EUR}
    fails: [purchase/amount.required]
  a signup with an invalid email address:
    record: {<<: *valid, type: signup, email: ann.example.com}
    fails: [signup/email.format]
  an unknown type:
    record: {<<: *valid, type: refund}
    fails: [variants]
